"""LSF's commands, one module for each or for a few that are alike.

To LSF all elements of an array have the array's id, and differ in their index. `selecting` finds the jobs that a
command line means, `fields` and `account` say a job in LSF's words, and `tables` lays out the columns.
"""
