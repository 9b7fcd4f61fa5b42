import { isRejected } from "./Wire.js"

/** Why sessions on this server, or with this set-up, cannot be returned to their first state. Retrying does not help. */
export class CannotClean extends Error {
  /** Its message says what to change, so no general advice follows it. */
  readonly namesRemedy = true

  constructor(problem: string, remedy?: string, cause?: unknown) {
    const never = `set reset: "never", with which each borrower inherits the last one's session`
    super(`sessions cannot be cleaned between loans: ${problem}. To go on, ${remedy ? `${remedy}, or ` : ""}${never}`, {
      cause
    })
  }
}

/** Each connection keeps the rows of its set-up's temporary tables in memory, and sends them for every loan. */
export const MOST_KEPT_BYTES = 16 * 2 ** 20

export const tooLargeToKeep = (table: string): CannotClean =>
  new CannotClean(
    `with ${table}, the temporary tables of the connection's set-up hold over 16 MB, which would be sent again for every loan`,
    "keep those rows in an ordinary table"
  )

/** For a failure to read those rows, or to put them back. */
export const refuseRows = (error: unknown): never => {
  if (!isRejected(error)) throw error
  throw new CannotClean(
    `the rows of the temporary tables of the connection's set-up cannot be copied (${(error as Error).message})`,
    "keep them in an ordinary table"
  )
}
