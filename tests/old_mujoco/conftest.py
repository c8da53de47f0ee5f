import os

# robosuite chooses EGL when it is imported, and compiling its controllers takes half a minute.
os.environ |= {"MUJOCO_GL": "osmesa", "NUMBA_DISABLE_JIT": "1"}
