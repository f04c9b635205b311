"""`oarlock demo`: a small application that is made to suffer, and loses nothing."""
