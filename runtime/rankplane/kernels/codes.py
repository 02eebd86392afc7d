"""The numbers that the kernels and their callers agree on."""

from enum import IntEnum, IntFlag, auto


class Kernel(IntEnum):
    FIND_COUNTS = auto()
    RUN_PROGRAM = auto()
    FIND_ROWS = auto()
    GATHER_SUMS = auto()
    TREE_BINS = auto()
    FILL_SLOTS = auto()
    SWEEP_TREES = auto()
    WALK_TREES = auto()
    RUN_DENSE = auto()


TREE_BLOCK = 256
"""The candidates that go through a forest together."""
SWEPT_TOGETHER = 4
"""The trees whose leaves are added in one pass. Each has a row of labels."""
CUT_GROUP = 16
"""The cuts that a value is compared with at once."""
LEAF_GROUP = 64
"""The leaves whose values AVX-512 looks up without leaving its registers."""
SET_BYTES = 32
"""A set of bins of one byte."""
WALKED_SET = 1 << 31
"""Added to a walked node's row of bins if it tests a set."""


class SweepStep(IntEnum):
    """Each candidate has a label, which starts as 0 and ends as the number of its leaf.

    A step is eight bytes: a row of bins (2), two labels or a distance (2), its kind, and its test (3). The test is a
    set's number, or a shift and a limit, where a bin passes if, shifted and as a signed byte, it is within the limit.
    """

    MOVE = 0
    """Candidates that have the first label and pass get the second."""
    MOVE_IN_SET = auto()
    MARK = auto()
    """All that pass get the second label's bits. It serves a whole level of a symmetric tree."""
    MARK_IN_SET = auto()
    JUMP = auto()
    """If the request's bin passes, so many steps are skipped."""
    JUMP_IN_SET = auto()


DENSE_BLOCK = 16
"""The candidates that go through a model's layers together."""
DENSE_PANEL = 6
"""The columns of a weight matrix that are stored together."""
DENSE_WEIGHTS, DENSE_MEMORY, FIRST_DENSE_MATRIX = 2, 3, 4


class DenseOp(IntEnum):
    """An instruction is the words `op, once, first, count, arity, array, offset, stride`.

    From `first`, the table of slots has its `count` results and then `arity` operands for each. Up to INTEGER_PRODUCT,
    the results share their operands. If `once`, only the first block runs it, since every candidate gets the same.
    """

    LOAD = auto()
    """Columns of an array, from an offset."""
    STORE = auto()
    PRODUCT = auto()
    """Of the operands and the weights at an offset in an array, whose rows are `stride` apart.

    With a stride of DENSE_PANEL the columns are in panels, one after another, and so are read in the order they lie.
    """
    INTEGER_PRODUCT = auto()

    SUM = auto()
    DOT = auto()
    """The sum of the products of pairs."""
    CHOOSE = auto()
    """The second operand if the first is above 0, and else the third."""
    QUANTISE = auto()
    """Four numbers as the bytes of a word. Then come 1 / scale, the zero point, and 0 and 255 less the zero point."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    AT_LEAST = auto()
    """The first operand, NaN included, unless the second is larger."""
    AT_MOST = auto()

    SQRT = auto()
    EXP = auto()
    SIGMOID = auto()
    TANH = auto()


class Op(IntEnum):
    """A program's instructions. Instruction n fills register n, with a value or a list for each of its rows."""

    CALL_OUT = auto()
    BIND = auto()
    BIND_LIVE = auto()
    SETTING = auto()
    SKIP = auto()
    BATCH = auto()
    END_BATCH = auto()
    KERNEL = auto()

    ALLOCATE = auto()
    LOAD = auto()
    STORE = auto()
    CAST = auto()
    GATHER = auto()
    SCATTER = auto()

    UNPACK = auto()
    FIELD = auto()
    BOX = auto()
    ENCODE = auto()
    TEXT_BYTES = auto()

    CURRENT_ROWS = auto()
    WHERE = auto()
    PLACES = auto()
    TOP = auto()

    CHECK_IDS = auto()
    FAILED_ITEMS = auto()
    MASK_INVALID = auto()
    SCORES = auto()

    PREMIX = auto()
    JOIN = auto()
    BUCKET = auto()
    VOCABULARY = auto()

    CUT = auto()
    PAD = auto()
    STACK = auto()
    ORDER = auto()
    TAKE = auto()
    UNIQUE = auto()
    LENGTH = auto()
    LOOKUP = auto()
    COUNT_COMMON = auto()
    DOT = auto()
    SAME_LENGTH = auto()

    TO_FLOAT = auto()
    TO_INTEGER = auto()
    SHIFT = auto()
    FILL_NAN = auto()
    IS_NAN = auto()
    ANY = auto()
    BUCKETIZE = auto()
    CHOOSE = auto()
    INTERPOLATE = auto()
    RANK = auto()
    MIN_MAX = auto()

    # From here on, arithmetic on floats.
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    POWER = auto()
    MIN = auto()
    MAX = auto()
    NEGATE = auto()
    ABS = auto()
    EXP = auto()
    LOG = auto()
    LOG1P = auto()
    SQRT = auto()
    ROUND_TO_FLOAT32 = auto()

    # From here on, arithmetic that decides something.
    MODULO = auto()
    FLOOR = auto()
    COALESCE = auto()
    AND = auto()
    OR = auto()
    LESS = auto()
    LESS_OR_EQUAL = auto()
    EQUAL = auto()


# An instruction is a row of the code table. Its inputs and then its constants are among the operands, from FIRST on.
OP, ROWS_OF, RELEASE, STEP, FIRST, INPUTS, CONSTANTS, INSTRUCTION_WORDS = range(8)

# A register's record. OFFSETS is 0 for single values, WIDTH is 0 for one axis, and MARK is the arena's top before it.
ADDRESS, COUNT, OFFSETS, ROWS, TYPE, WIDTH, HINT, MARK, RECORD_WORDS = range(9)
INT64, FLOAT64, FLOAT32, UINT8 = (ord(kind) << 8 | size for kind, size in (("i", 8), ("f", 8), ("f", 4), ("u", 1)))
"""A TYPE is numpy's letter for its kind, above its size."""
EVERY_ROW = ABSENT = -1
"""The HINT of places that leave nothing out, and of a field that is missing altogether."""

# The words before a frame's registers. A run's settings come first.
LEVEL, IS_WARM_UP, MEASURES_COVERAGE, IS_TIMED, TOP, TICKED, PIECE_SECONDS = range(7)
BASE, LIMIT, SLOTS, PC, BATCH_BEGAN, FAULT = range(7, 13)
DIGITS, HEADER_WORDS = FAULT + 4, 24
"""A fault is its code and three numbers. DIGITS is room for one integer as text."""

# The first of a frame's slots, which hold Python objects.
REGISTERS, ARENA, CODE, OPERANDS, TICKS, RAGGED_TYPE, FIRST_FREE_SLOT = range(7)


class Fault(IntEnum):
    """Why an instruction wants Python's attention."""

    ARENA_FULL = auto()
    OTHER = auto()
    MISSING = auto()
    GAP = auto()
    LENGTH = auto()
    ROUNDED = auto()
    SPELLS_INTEGER = auto()
    MISMATCH = auto()


class Tag(IntEnum):
    """A field's value is a cell: this tag and two words. A container's cells follow it."""

    NULL = 0
    INTEGER = auto()
    FLOAT = auto()
    TEXT = auto()
    BYTES = auto()
    LIST = auto()
    MAP = auto()
    TUPLE = auto()


class EncodingCode(IntEnum):
    """Of ENCODE. The compiler's `Encoding` says what each means."""

    DIGEST = auto()
    BITS = auto()
    MATCH = auto()
    KEY = auto()
    NUMBER = auto()
    PASSED = auto()
    TEXT = auto()


class Option(IntFlag):
    """Of ENCODE. `InputEncoder` says what each means."""

    LISTED = auto()
    TAKES_FIRST = auto()
    MAP_KEYS = auto()
    MAP_WEIGHTS = auto()
    REQUIRED = auto()
    TAKES_GAPS = auto()
    CHECKS_TEXT = auto()
    CHECKS_FLOATS = auto()
    KEEPS_BLANKS = auto()
    ONLY_FLAGS = auto()


class Test(IntEnum):
    """Of WHERE."""

    IS_PLACE = auto()
    IS_TRUE = auto()
    IS_NOT_TRUE = auto()


FAILED_ITEM = 0x7FC0BAD1
"""It fills the results of an item on which the item part failed. No arithmetic gives this NaN, and no bins end so."""

# Byte offsets in CPython's objects and numpy's arrays and dtypes. `library.check_layout` compares them with the truth.
OBJECT_TYPE, SEQUENCE_LENGTH, SEQUENCE_ITEMS = 8, 16, 24
ARRAY_DATA, ARRAY_AXES, ARRAY_SHAPE, ARRAY_DTYPE, ARRAY_FLAGS = 16, 24, 32, 56, 64
DTYPE_KIND, DTYPE_SIZE = 24, 40

# FILL_SLOTS: what it returns in place of a length, the size of its records, and the code of a value like no other.
TOO_FEW, OUT_OF_MOVES = 1 << 40, 1 << 41
SLOT_RECORD_WORDS = 12
NO_KIND = 0x9AE16A3B2F90404F - (1 << 64)
"""The fingerprint of empty text."""

# The perfect hash of an item table's keys.
INDEX_MIX, INDEX_REMIX = 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93
