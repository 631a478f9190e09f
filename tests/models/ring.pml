/* The claim, publish, lap and recover protocol of native/ring.h and native/write.h.
 *
 * A stopped process is one that is not scheduled, so every interleaving covers that. No statement
 * of a client blocks. A writer may die before any step; its successor takes the same client number.
 * Each -DNO_... removes one guard, and must make an assertion fail. With -DUPDATES, an updater
 * takes the place of the second writer.
 */
#define SLOTS 2
#define IDS 4
#define EMPTY 0
#define HELD 1
#define READY 2
#define NEW 10

typedef Stamp { byte state; byte version; bit client; bit generation };
Stamp stamp[SLOTS];
byte id_plus_one[SLOTS], first_half[SLOTS], second_half[SLOTS];
byte cursor;
bit locked[2], generation[2];

/* Only for the assertions. */
byte newest_published[SLOTS], inside[SLOTS];
bit has_died;

#define SAME(slot) (stamp[slot].version == version && stamp[slot].state == state)
#define MAY_DIE if :: !has_died -> goto die :: skip fi

proctype Writer(bit me)
{
  byte id, slot, state, version;
  bit holder, held_in, dead, mine;

join:
  locked[me] = 1;
#ifndef NO_GENERATION
  generation[me] = mine;
#endif
  mine = 0;

take:
  atomic { id = 0; slot = 0; state = 0; version = 0; holder = 0; held_in = 0; dead = 0 };
  if
  :: atomic { cursor < IDS -> id = cursor; cursor++; slot = id % SLOTS }
  :: cursor == IDS -> goto done
  fi;
  MAY_DIE;

claim:
#ifdef NO_PROBE_ORDER
  dead = !locked[1 - me];
#endif
  atomic {
    state = stamp[slot].state; version = stamp[slot].version;
    holder = stamp[slot].client; held_in = stamp[slot].generation
  };
  if
  :: state == HELD ->
#if defined(NO_LIVENESS_CHECK)
     dead = 1;
#elif !defined(NO_PROBE_ORDER)
     dead = generation[holder] != held_in;
     dead = dead || !locked[holder];
#endif
     if :: !dead -> goto take :: else fi
  :: else
  fi;
#ifndef NO_LAP_CHECK
  if :: id_plus_one[slot] > id -> goto take :: else fi;
#endif
  if
  :: atomic {
       SAME(slot) ->
       stamp[slot].state = HELD; stamp[slot].version++;
       stamp[slot].client = me; stamp[slot].generation = generation[me];
       mine = 1; inside[slot]++;
       assert(inside[slot] == 1);           /* Promise 3: nobody takes a live writer's slot. */
       assert(newest_published[slot] <= id) /* Promise 2: only a newer row replaces a row. */
     }
  :: !SAME(slot) -> goto claim
  fi;
  MAY_DIE;
  id_plus_one[slot] = id + 1;
  MAY_DIE;
  first_half[slot] = id + 1;
  MAY_DIE;
  second_half[slot] = id + 1;
  MAY_DIE;
  atomic { stamp[slot].state = READY; newest_published[slot] = id + 1; inside[slot]--; mine = 0 };
  goto take;

die:
  atomic { inside[slot] = inside[slot] - mine; has_died = 1; locked[me] = 0; mine = 1 };
  if :: goto join :: goto done fi; /* `mine` now says that the generation must rise. */

done:
  skip
}

/* Rewrites a row in place, as native/update.h does. Its bytes are the row's id plus NEW. */
#ifdef UPDATES
proctype Updater()
{
  byte slot, state, version, id;

  select(slot : 0 .. SLOTS - 1);
  atomic { state = stamp[slot].state; version = stamp[slot].version };
  id = id_plus_one[slot];
  if
  :: atomic {
#ifdef NO_UPDATE_SWAP
       state == READY && stamp[slot].state == READY ->
#else
       state == READY && SAME(slot) ->
#endif
       stamp[slot].state = HELD; stamp[slot].client = 1; stamp[slot].generation = generation[1];
#ifndef NO_UPDATE_VERSION
       stamp[slot].version++;
#endif
       locked[1] = 1; inside[slot]++;
       assert(inside[slot] == 1)
     };
     if :: skip :: goto die fi;
     first_half[slot] = id + NEW;
     if :: skip :: goto die fi;
     second_half[slot] = id + NEW;
     atomic { stamp[slot].state = READY; inside[slot]-- }
  :: !(state == READY && SAME(slot))
  fi;
  goto done;

die:
  atomic { inside[slot]--; locked[1] = 0 };

done:
  skip
}
#endif

proctype Reader()
{
  byte slot, state, version, id, first, second;

  select(slot : 0 .. SLOTS - 1);
  atomic { state = stamp[slot].state; version = stamp[slot].version };
  id = id_plus_one[slot];
  first = first_half[slot];
  second = second_half[slot];
  if
#ifdef NO_RECHECK
  :: state == READY ->
#elif defined(NO_VERSION)
  :: state == READY && stamp[slot].state == READY ->
#else
  :: state == READY && SAME(slot) ->
#endif
     assert(id > 0 && first % NEW == id && second == first) /* Promises 1 and 4. */
  :: else
  fi
}

init
{
  byte slot;

#ifdef UPDATES
  atomic { run Writer(0); run Updater(); run Reader() };
#else
  atomic { run Writer(0); run Writer(1); run Reader() };
#endif
  _nr_pr == 1;
  /* Recovery: whatever is still held can be told to be a dead writer's. */
  for (slot : 0 .. SLOTS - 1) {
    assert(stamp[slot].state != HELD || !locked[stamp[slot].client] ||
           generation[stamp[slot].client] != stamp[slot].generation)
  }
}
