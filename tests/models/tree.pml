/* Tree::settle in native/tree.h: racing updates, one of which may die, leave exact sums.
 *
 * Leaves 0 and 1 share parent 0, leaf 2 has parent 1, and the root is above both.
 * Each -DNO_... removes one guard, and must make the assertion fail.
 */
byte leaf[3], parent[2], root;
bit owes_repair;

inline settle(node, left, right)
{
  do
  :: sum = left;
     sum = sum + right;
     if :: node == sum -> break :: else fi;
     if :: mortal -> owes_repair = 1; goto dead :: skip fi;
     node = sum;
     if :: mortal -> owes_repair = 1; goto dead :: skip fi;
#ifdef NO_SECOND_LOOK
     break
#endif
  od;
  sum = 0
}

proctype Update(byte slot; byte mass; bit mortal)
{
  byte sum;

  leaf[slot] = mass;
  if
  :: slot < 2 -> settle(parent[0], leaf[0], leaf[1])
  :: else -> settle(parent[1], leaf[2], 0)
  fi;
  settle(root, parent[0], parent[1]);
dead:
  skip
}

proctype Repair()
{
  byte sum;
  bit mortal;

  if
  :: owes_repair ->
     settle(parent[0], leaf[0], leaf[1]);
     settle(parent[1], leaf[2], 0);
     settle(root, parent[0], parent[1])
  :: timeout
  fi;
dead:
  skip
}

init
{
  atomic {
#ifndef NO_REPAIR
    run Repair();
#endif
    run Update(0, 1, 1); run Update(1, 2, 0); run Update(2, 4, 0)
  };
  _nr_pr == 1;
  assert(parent[0] == 3 && parent[1] == 4 && root == 7)
}
