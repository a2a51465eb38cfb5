"""What the guards of all engines share. It imports no engine."""
