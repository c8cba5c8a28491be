"""Encoded files to finished views on the device, through DALI or through Pillow."""
