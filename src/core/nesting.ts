import type { Slot, Loan } from "./model.js"

/** The nearest loan that still holds a connection, starting at `start` and following `outer`. */
export const innermostLoan = (start: Loan | undefined): Loan | undefined => {
  let loan = start
  while (loan && loan.phase !== "lent") loan = loan.outer
  // Dropping finished links keeps a run of overlapping loans from growing into a chain.
  if (loan?.outer) loan.outer = innermostLoan(loan.outer)
  return loan
}

/** Marks the loans that cannot end until `waiter` is served, because the same fiber holds them. */
export const blockOuterLoans = (waiter: Loan, slots: ReadonlySet<unknown>): void => {
  for (let loan = waiter.outer; loan; loan = loan.outer) {
    if (loan.phase === "lent" && loan.endsWithOwner && loan.owner === waiter.owner && slots.has(loan.slot))
      loan.slot!.blockedOn = waiter
  }
}

/** If every connection's holder is waiting for another connection, the request to fail: the one that came last. */
export const deadlockVictim = <T extends Loan>(slots: Iterable<Slot<T>>): T | undefined => {
  let victim: T | undefined
  for (const slot of slots) {
    const waiter = slot.blockedOn
    if (waiter?.phase !== "waiting") return undefined
    if (!victim || waiter.arrival > victim.arrival) victim = waiter
  }
  return victim
}
