/** Why sessions on this server, or with this set-up, cannot be returned to their first state. Retrying does not help. */
export class CannotClean extends Error {
  constructor(problem: string, remedy?: string, cause?: unknown) {
    const never = `set reset: "never", with which each borrower inherits the last one's session`
    super(`sessions cannot be cleaned between loans: ${problem}. To go on, ${remedy ? `${remedy}, or ` : ""}${never}`, {
      cause
    })
  }
}

/** Facts about a session's temporary objects, each under a name that a message can show, such as "the rows of desk". */
export type TemporaryState = ReadonlyMap<string, string | null>

/**
 * The first fact on which two repeats agree with each other, but not with the set-up. One that differs every time
 * comes from a clock or from changing data, and shows nothing.
 */
export const findLost = (wanted: TemporaryState, first: TemporaryState, second = first): string | undefined =>
  [...wanted].find(([name, value]) => first.get(name) !== value && first.get(name) === second.get(name))?.[0]

/** Two quick repeats agree on a clock that counts whole seconds, so one more comes after it has ticked. */
export const confirmLost = async (
  wanted: TemporaryState,
  first: TemporaryState,
  repeatAndRead: () => Promise<TemporaryState>
): Promise<string | undefined> => {
  await new Promise((resolve) => setTimeout(resolve, 1_000))
  return findLost(wanted, first, await repeatAndRead())
}

export const cannotRestore = (lost: string, leftOut: ReadonlyArray<string>): CannotClean =>
  new CannotClean(
    `the connection's set-up does not give ${lost} again without ${leftOut.join(" or ")}, which cannot be repeated`,
    "make and fill each temporary table in a statement of its own, which changes nothing else"
  )
