"""From the bytes of a member to its value: one decoder for each kind."""
