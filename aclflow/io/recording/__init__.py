"""Recording of compressed packets: segments, clips and their retention."""
