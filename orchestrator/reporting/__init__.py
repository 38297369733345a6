"""Everything that a person sees, in the console or in a report. It is read from run folders."""
