"""What every task needs to read a user's files: pictures, problem reports, drawing."""
