"""Tasks, channels, admission, the device scheduler, statistics and the three front ends."""
