"""Our engine on a GPU beside other engines. It needs no network and none of the transports' packages."""
