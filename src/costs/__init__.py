"""The cost model, which layout, fusion, schedules and reports all ask.

`prices.py` is the one table of cycles, and `lanes.py` prices a vector's access by where its lanes
lie. `formulas.py` adds those up for a kernel that has no loops yet, and `loops.py` for loops.
"""
