import type { Loan } from "./model.js"

/** The nearest loan that still holds a connection, starting at `start` and following `outer`. */
export const innermostLoan = (start: Loan | undefined): Loan | undefined => {
  let loan = start
  while (loan && loan.phase !== "lent") loan = loan.outer
  // Dropping finished links keeps a run of overlapping loans from growing into a chain.
  if (loan?.outer) loan.outer = innermostLoan(loan.outer)
  return loan
}

/** Marks the loans that cannot end until `waiter` is served, because the same fiber holds them. */
export const blockOuterLoans = (waiter: Loan): void => {
  for (let loan = waiter.outer; loan; loan = loan.outer) {
    // A loan in a sandbox has no slot.
    if (loan.phase === "lent" && loan.slot && loan.endsWithOwner && loan.owner === waiter.owner)
      loan.slot.blockedOn = waiter
  }
}

/** True if every connection that could serve `waiter` is held by a fiber that waits too, and so on for each of those. */
export const isDeadlocked = (waiter: Loan): boolean => {
  const stuck = new Set([waiter])
  for (const loan of stuck) {
    let awaitsAny = false
    for (const { blockedOn } of loan.pool!.slotsAwaitedBy(loan)) {
      if (blockedOn?.phase !== "waiting") return false
      stuck.add(blockedOn)
      awaitsAny = true
    }
    if (!awaitsAny) return false
  }
  return true
}
