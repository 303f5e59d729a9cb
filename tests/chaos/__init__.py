"""The fault campaign. docs/faults.md says what it does, and how to read its history."""
