"""Size limits on one request. Each is checked before the work that it guards."""

MIB = 1 << 20

MAX_REQUEST_BYTES = 64 * MIB
MAX_IMAGE_BYTES = 20 * MIB
MAX_IMAGE_PIXELS = 64_000_000
MAX_IMAGE_SIDE = 65_535
MAX_IMAGES = 16
MAX_PROMPT_CHARACTERS = 1_000_000
MAX_MESSAGES = 2048
MAX_PARTS = 8192
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 1024
MAX_TOP_LOGPROBS = 20
MAX_CONSTRAINT_CHARACTERS = 100_000
MAX_SCHEMA_DEPTH = 32
MAX_NUMBER_DIGITS = 20
MAX_SALT_CHARACTERS = 256
MAX_HTTP_ANSWERS = 16
MAX_HTTP_JSON_VALUES = 2_000_000
MAX_HTTP_JSON_KEYS = 250_000


def by_name() -> dict[str, int]:
    """The limits as model info reports them, such as `max_images`."""
    return {name.lower(): value for name, value in globals().items() if name.startswith("MAX_")}
