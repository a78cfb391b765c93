version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # Generate and GenerateStream share one request on purpose.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
breaking:
  use:
    - FILE
