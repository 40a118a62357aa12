import sys

from keras_fusednorm_launcher import main

if __name__ == "__main__":
    sys.exit(main())
