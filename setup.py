"""The compiled extension. It is optional, so the install succeeds where it cannot be built."""

from glob import glob

from setuptools import Extension, setup

extension = Extension(
    "patchline.loaders.probe._extension",
    sources=sorted(glob("patchline/loaders/probe/extension/*.c")),
    depends=glob("patchline/loaders/probe/extension/*.h"),
    extra_compile_args=["-O3"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[extension], options={"bdist_wheel": {"py_limited_api": "cp311"}})
