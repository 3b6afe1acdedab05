"""The files in a shard's directory.

DIRECTORY/latest/            the checkpoint that the shard starts from, with its bases
DIRECTORY/log                the changes since then, if the shard is durable
DIRECTORY/log.new            the log's later records, while a save is trimming it
DIRECTORY/incoming/NAME/     the rows of a table that one of those changes swaps in
DIRECTORY/damaged-log-RUN    a log as it was before a start cut off its damaged part
DIRECTORY/acknowledged       the number of the last of them
DIRECTORY/unsaved            exists while changes are in neither `latest` nor the log
DIRECTORY/started            outlasts a lost checkpoint, which must not pass for a new directory
DIRECTORY/checkpoints/NAME/  named checkpoints
"""

LATEST = "latest"
LOG = "log"
INCOMING = "incoming"
DAMAGED_LOG = "damaged-log"
TALLY = "acknowledged"
UNSAVED = "unsaved"
STARTED = "started"
