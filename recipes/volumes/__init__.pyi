from .config import Config as Config
from .inference import Segmenter as Segmenter
from .data.nifti import save_image as save_image
