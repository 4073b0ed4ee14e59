"""From the values that users hand over to Arrow tables of the declared types, exactly or not at all."""
