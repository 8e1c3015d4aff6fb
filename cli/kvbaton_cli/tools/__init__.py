"""The operator's commands, which serve no model: status, drain, doctor, drill and bench."""
