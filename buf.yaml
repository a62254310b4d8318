version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # TorchEasyRec's files fix these names: T_max, the enum values NONE and L2, the package.
    - FIELD_LOWER_SNAKE_CASE
    - ENUM_VALUE_PREFIX
    - ENUM_ZERO_VALUE_SUFFIX
    - PACKAGE_VERSION_SUFFIX
    # optimizer_pb2.ExponentialDecayLR must exist, as it does there.
    - IMPORT_NO_PUBLIC
breaking:
  use:
    - FILE
    - FIELD_WIRE_COMPATIBLE_TYPE
  except:
    # A count may grow from 32 bits to 64: its stored values read the same.
    - FIELD_SAME_TYPE
