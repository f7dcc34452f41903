"""Our declarations of MNN's tables, which drive both the reader and the writer."""

from mnnjax.frontend.schema.arithmetic import *
from mnnjax.frontend.schema.layers import *
from mnnjax.frontend.schema.movement import *
from mnnjax.frontend.schema.net import *
from mnnjax.frontend.schema.quantized import *
from mnnjax.frontend.schema.tensors import *
from mnnjax.frontend.schema.vision import *
