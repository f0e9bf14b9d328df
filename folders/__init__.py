"""People's own images: finding and reading the files, --append, the review list, --predict."""

from folders.files import find_images
from folders.pixels import read_images

__all__ = ["find_images", "read_images"]
