"""The rules that hold in any IR, and the functions that they call."""
