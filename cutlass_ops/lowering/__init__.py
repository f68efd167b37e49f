"""From a call to its schedule: ties the epilogue to the buffers, merges batches, adds copies, and asks the families."""
