"""The files in a shard's directory, and what they say that its last save lacks.

DIRECTORY/latest/            the checkpoint that the shard starts from
DIRECTORY/log                the changes since then, if the shard is durable
DIRECTORY/incoming/NAME/     the rows of a table that one of those changes swaps in
DIRECTORY/damaged-log-RUN    a log as it was before a start cut off its damaged part
DIRECTORY/acknowledged       the number of the last of them
DIRECTORY/unsaved            exists while changes are in neither `latest` nor the log
DIRECTORY/started            outlasts a lost checkpoint, which must not pass for a new directory
DIRECTORY/checkpoints/NAME/  named checkpoints
"""

from param_store._shard import checkpoint, tally
from param_store._shard.log import Scan

LATEST = "latest"
LOG = "log"
INCOMING = "incoming"
DAMAGED_LOG = "damaged-log"
TALLY = "acknowledged"
UNSAVED = "unsaved"
STARTED = "started"


def omissions(reader: checkpoint.Reader) -> list[str]:
    """What its shard acknowledged and this checkpoint lacks, if it is some shard's `latest`."""
    if "history" not in reader.shards[0]:
        return []
    path, saved = reader.path, reader.shards[0]["history"]["number"]
    folder = path.resolve().parent
    if (log := folder / LOG).is_file():
        try:
            is_ahead = any(record.header["number"] > saved for record in Scan(log))
        except (ValueError, OSError) as error:
            return [f"{path} may lack changes, since the log beside it cannot be read: {error}"]
        if is_ahead:
            return [
                f"{path} ends at change {saved}, and the later ones in {log} are left out. "
                f"To include them, start a shard on {folder} and stop it with SIGTERM first"
            ]
    if (folder / UNSAVED).exists() or (tally.read(folder / TALLY) or 0) > saved:
        return [f"{path} ends at change {saved}, and lacks later ones that its shard never saved"]
    return []
