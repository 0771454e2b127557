"""The 64-bit words that Python and the native loops share, by their positions."""

#: The words in two cache lines, which processors fetch together. Busy words get so many each.
LINE = 16


class TeamWord:
    """One for each pool."""

    #: For each priority, a bit for each board that has tiles to claim.
    OPEN = 0
    #: Counts the launches that were opened. Helpers poll this.
    VERSION = 3
    IS_CLOSED = 4

    #: When a leader last wanted helpers, and how many of them are worth waking.
    WANTED_AT = LINE
    WORTH_WAKING = LINE + 1
    #: The helper whose core the latest leader is on. The others rank from the next one on.
    DISPLACED = 5
    #: Until then, threads that compute keep their cores.
    OFFERS_RESUME_AT = 6

    #: The most threads that may compute at once.
    THREADS = 2 * LINE
    #: The address of `Workers.activity`, and the number of those workers.
    ACTIVITY, WORKERS = 2 * LINE + 1, 2 * LINE + 2
    #: The addresses of functions of the C library and of Python's.
    CLOCK, YIELD, ACQUIRE, RELEASE = range(2 * LINE + 3, 2 * LINE + 7)
    #: If helpers are bound to cores, those of `sched_getcpu` and of a table of each core's helper.
    CURRENT_CORE, HELPER_OF_CORE = 2 * LINE + 7, 2 * LINE + 8
    #: The length of that table. Cores with higher numbers share its entries.
    CORE_COUNT = 1024

    #: The address of each board that helpers can see.
    BOARDS, MAX_BOARDS = 3 * LINE, 63
    #: For each helper, whether it is asleep, and then the lock that it sleeps on.
    SLEEPERS = 7 * LINE


class BoardWord:
    """The progress of one command list. Its leader writes it, and helpers claim tiles from it."""

    #: The address of its team, and its bit in `TeamWord.OPEN`: none, if helpers can't see it.
    TEAM, BIT = 0, 1
    #: Set by Python: whether a caller leads, and not a worker; and the job's priority.
    IS_CALLER, PRIORITY = 2, 3
    #: Set by Python: to return after each command; to return soon; to skip all tiles that are left.
    IS_STEPPED, IS_INTERRUPTED, IS_STOPPED = 4, 5, 6
    #: Where in the list the current command is, or 0 if none is left, and whether that has begun.
    CURSOR, HAS_BEGUN = LINE, LINE + 1
    #: For each loop that the cursor is in, outermost first, the turns that are left.
    TURNS, MAX_DEPTH = LINE + 2, LINE - 2

    #: A copy of the current command's header.
    COMMAND = 2 * LINE
    #: How many of its tiles are yet to end.
    UNFINISHED = 3 * LINE
    ARGUMENTS, MAX_ARGUMENTS = 4 * LINE, 256 * LINE
    #: A `LINE` for each thread's share of the tiles: the next in the low half, the end in the high.
    SHARES = ARGUMENTS + MAX_ARGUMENTS


class CommandWord:
    """A launch in a command list, which starts with its own length in words.

    After the header, each argument is a source and a number to add to what that gives.
    """

    FUNCTION, TILES, THREADS = 0, 1, 2
    #: The fewest and the most tiles to claim at once.
    FEWEST, MOST = 3, 4
    #: How many helpers repay being woken for it.
    WORTH_WAKING = 5
    ARGUMENT_COUNT = 6
    HEADER = 7

    #: With no function, it is a loop's start, whose argument is the counter, or its end. A start
    #: jumps to the target if no turn is left, and an end if one is.
    DEPTH, TARGET, SHIFT, MASK = range(1, 5)

    #: A source is this, or a slot's number, or this minus one minus a scalar's.
    CONSTANT = -1
