"""The former name of `RowReader`."""

from reward_recipes.data.layouts.row_reader import RowReader

Intake = RowReader
