/* Makes the files that the host describes on standard input. hostagent/images/unpacker.py is the other end. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* main.c */
extern bool is_layer; /* else the files are copied into a guest that is in use */
_Noreturn void fail(void);

/* tree.c. Names are relative to the directory that was last entered, which is the working directory. */
bool enter(const char *directory, bool create);
void leave(void);
void note_new(const char *name);
bool remove_all(const char *name);
void remove_old(const char *name);
void remove_old_children(void);
