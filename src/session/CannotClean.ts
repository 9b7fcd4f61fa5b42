/** Why sessions on this server, or with this set-up, cannot be returned to their first state. Retrying does not help. */
export class CannotClean extends Error {
  constructor(problem: string, remedy?: string, cause?: unknown) {
    const never = `set reset: "never", with which each borrower inherits the last one's session`
    super(`sessions cannot be cleaned between loans: ${problem}. To go on, ${remedy ? `${remedy}, or ` : ""}${never}`, {
      cause
    })
  }
}
