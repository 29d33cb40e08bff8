"""Errors in fetching and decoding data: the Hugging Face Hub, object stores, and damaged files."""

from ddpwatch.diagnose.errors.pattern import ErrorPattern
from ddpwatch.model import Cause, Retry

_CLIENTS = (
    r"/(urllib3?|requests|httpx\d?|httpcore\d?|aiohttp|fsspec|s3fs|gcsfs|adlfs|a?i?o?botocore"
    r"|huggingface_hub|http|google/cloud|azure)/"
)
_NO_ANSWER = (
    "a remote server did not answer, which often passes, so a restart is worth trying. To depend on"
    " it less, download the files beforehand to a local disk, or raise the client's timeout and"
    " retries."
)

PATTERNS = (
    ErrorPattern(
        Cause.REMOTE_REFUSED,
        r"^(GatedRepoError|RepositoryNotFoundError|RevisionNotFoundError|DatasetNotFoundError)\b"
        r"|trying to access a gated repo|is not a local folder and is not a valid model identifier",
        Retry.NO,
        "the Hub has no such repository, or this job may not read it. Check the name, accept its"
        " terms, and set HF_TOKEN on every node.",
    ),
    ErrorPattern(
        Cause.REMOTE_REFUSED,
        r"^OfflineModeIsEnabled\b|outgoing traffic has been disabled",
        Retry.NO,
        "the job is offline, and this file is not in its cache. Download it beforehand, into the"
        " HF_HOME that the job uses.",
    ),
    ErrorPattern(
        Cause.REMOTE_REFUSED,
        r"Unable to locate credentials|An error occurred \((AccessDenied|ExpiredToken|403"
        r"|InvalidAccessKeyId|NoSuchBucket)\)|\b40[13] Client Error|HTTP Error 40[13]\b"
        r"|Client error '40[13] |^DefaultCredentialsError\b|CERTIFICATE_VERIFY_FAILED",
        Retry.NO,
        "a remote store refused this job, or is not trusted. Check the address, and that every node"
        " has the certificates and credentials that it needs.",
    ),
    ErrorPattern(
        Cause.REMOTE_REFUSED,
        r"Protocol not known: \w+|(Install|Please install) (s3fs|gcsfs|adlfs) to access",
        Retry.NO,
        "fsspec has no driver for this kind of address. Install it on every node: s3fs, gcsfs or"
        " adlfs.",
    ),
    ErrorPattern(
        Cause.REMOTE_UNAVAILABLE,
        r"\b429 (Client Error|Too Many Requests)|HTTP Error 429|An error occurred \(SlowDown\)",
        Retry.YES,
        "a remote server is limiting this job's requests. Download the files once, to a local disk,"
        " and not on every rank.",
    ),
    ErrorPattern(
        Cause.REMOTE_UNAVAILABLE,
        r"HTTPS?ConnectionPool\(host=|^(Read|Connect|Pool|Write|Server|FS)Timeout(Error)?\b"
        r"|^(ChunkedEncodingError|IncompleteRead|RemoteDisconnected|RemoteProtocolError"
        r"|EndpointConnectionError|ClientPayloadError|ClientConnectorError|ServerDisconnectedError"
        r"|ResponseStreamingError|LocalEntryNotFoundError)\b|\b50[0234] Server Error"
        r"|HTTP Error 50[0234]\b|Server error '50[0234] |We couldn't connect to '"
        r"|Consistency check failed: file should be of size|CAS service error"
        r"|An error occurred \((RequestTimeout|InternalError|ServiceUnavailable|503)\)"
        r"|AWS Error NETWORK_CONNECTION|urlopen error",
        Retry.YES,
        _NO_ANSWER,
    ),
    ErrorPattern(
        Cause.REMOTE_UNAVAILABLE,
        r"^(TimeoutError|timeout|Connect(ion\w*)?Error|ReadError|gaierror|SSL\w*Error)\b",
        Retry.YES,
        _NO_ANSWER,
        within=_CLIENTS,
    ),
    ErrorPattern(
        Cause.DATA_DAMAGED,
        r"image file is truncated|cannot identify image file|broken (data stream when reading image"
        r"|PNG) file|Truncated File Read|Unsupported image file\. Only|moov atom not found"
        r"|Invalid data found when processing input|Parquet magic bytes not found"
        r"|Not a gzipped file|Compressed file ended before the end-of-stream"
        r"|^ReadError: unexpected end of data|Error opening .*: Format not recognised"
        r"|\(truncated file: eof",
        Retry.NO,
        "a file of the dataset is damaged or cut off. Print its path where it is read, and fetch it"
        " again; or catch the error in the dataset, and skip that sample.",
    ),
)
