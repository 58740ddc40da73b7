"""The release of kvrelay that is running."""

from importlib.metadata import version

VERSION = version("kvrelay")
