"""Background work that follows the load on the shared CPUs: elastic pools, and loans of CFS quota."""
