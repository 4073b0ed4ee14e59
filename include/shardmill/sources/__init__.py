"""From generators and input files to Arrow tables that have the declared types and shapes."""
