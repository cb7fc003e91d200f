version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # The folder mirrors the Python package, because generated imports copy the file's path.
    - PACKAGE_DIRECTORY_MATCH
