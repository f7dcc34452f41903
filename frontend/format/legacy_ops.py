"""Op ids and tables whose meaning has changed since 2019. Read as today's, they would give wrong results."""

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import UnsupportedError
from mnnjax.frontend.schema.codes import PARAMS_TABLES

_NO_TABLE = type(None)

# Today's op: what its id meant before, until when, and the tables that today's op comes with.
_REUSED_IDS: dict[str, tuple[str, int, tuple[type, ...]]] = {
    "Unique": ("Embed", 2021, (_NO_TABLE, s.Axis, s.Extra)),
    "Segment": ("SPP", 2021, (s.Extra, _NO_TABLE)),
    "ImageProcess": ("Cubic", 2021, (s.ImageProcess,)),
    "Im2Col": ("FloorMod", 2021, (s.Convolution2D,)),
    "Col2Im": ("Split", 2022, (s.Convolution2D,)),
    "ConvTranspose3D": ("ZeroGrad", 2022, (s.Convolution3D,)),
    "MoE": ("MVN", 2025, (s.Extra,)),
    "DynamicQuant": ("QuantizeLinear", 2023, (_NO_TABLE,)),
    "Stft": ("DequantizeLinear", 2023, (s.Stft, _NO_TABLE)),
}
_RECONVERT = "today's MNN can't run it either, so convert the model again from its source"


def check_op_version(kind: str, op: s.Op) -> None:
    if op.params_type > max(PARAMS_TABLES) and not kind.startswith("op type"):
        raise UnsupportedError(
            f"its parameter table (number {op.params_type}) is newer than mnnjax knows; upgrade mnnjax"
        )
    if kind in _REUSED_IDS:
        earlier, year, tables = _REUSED_IDS[kind]
        if not isinstance(op.params, tables):
            raise UnsupportedError(f"its op id meant {earlier} until {year}, and it looks so; {_RECONVERT}")
    if isinstance(op.params, s.GRU) and _is_shifted(op.params):
        raise UnsupportedError(f"its table has the layout that MNN used before 1.1.6; {_RECONVERT}")


def _is_shifted(gru: s.GRU) -> bool:
    """A field was inserted, which leaves an old file's gate bias where the matrix is now."""
    return gru.forward_gate_weight is not None and len(gru.forward_gate_weight.dims or ()) == 1
