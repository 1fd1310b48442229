"""From sources to tickets: readers, mailboxes, turns and the entrance."""
