from .config import Config as Config
from .data.scans import save_image as save_image
from .inference import Segmenter as Segmenter
