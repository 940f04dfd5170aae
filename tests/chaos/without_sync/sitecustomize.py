"""On PYTHONPATH, this takes the syncs out of every Python program, to show that the suite notices."""

import os

os.fsync = lambda descriptor: None
