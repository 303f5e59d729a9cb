"""The fault campaign. docs/testing.md says what it does."""
