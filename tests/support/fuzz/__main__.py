"""Runs a target under Atheris. The other arguments are libFuzzer's."""

import random
import resource
import sys
import tempfile
from pathlib import Path

import atheris

from . import TARGETS, target

MEGABYTES, SECONDS = 1024, 30  # for the process, and for one input
ADDRESSES = 4 << 30  # which also catches memory that is asked for and never touched

if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(f"name one of {', '.join(TARGETS)}")
with atheris.instrument_imports(include=["aclflow.io", "aclflow.importer", "aclflow.layers"]):
    chosen = target(sys.argv[1])


def mutate(data, most, seed):
    chance = random.Random(seed)
    made = chosen.mutated(data, chance) if chance.random() < 0.7 else data
    return made if made != data and len(made) <= most else atheris.Mutate(data, most)


with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(chosen.seeds()):
        Path(corpus, str(number)).write_bytes(seed)
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESSES, ADDRESSES))
    options = [f"-rss_limit_mb={MEGABYTES}", f"-timeout={SECONDS}", "-max_len=16384", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *options, *sys.argv[2:], corpus], chosen.takes, custom_mutator=mutate)
    atheris.Fuzz()
