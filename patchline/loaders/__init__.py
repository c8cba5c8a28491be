"""From a source of image files to uint8 batches on the device."""
