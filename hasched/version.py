"""The release number, apart from the package so that the build can read it without imports."""

__version__ = "0.3.0"
