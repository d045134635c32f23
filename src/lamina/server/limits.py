"""What one request may ask for. docs/serving.md states these."""

MAX_BODY_BYTES = 8 * 2**20
MAX_NESTING = 64
MAX_KEYS = 2**16  # in a body, with each object and array counted as one more
MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_BATCH_TOKENS = 2**20  # in the prompts of all the choices, where there are several
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_SCHEMA_CHARACTERS = 2**17
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_TOP_LOGPROBS = 20
MAX_BIASES = 4096

BODY_SECONDS = 60.0
STALL_SECONDS = 20.0  # for which a client may read nothing of an answer that is waiting for it
DEFAULT_MAX_REQUESTS = 512  # in flight. Many systems give a process 1,024 file descriptors.
