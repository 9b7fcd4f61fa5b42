// Skips tests that need to restart, copy or give files to a server, when the environment points at a running one.
const PREFIX = "Not run: "

export class NotRun extends Error {
  constructor(readonly reason: string) {
    super(PREFIX + reason)
  }
}

let lastReason: string | undefined

/**
 * Skips the running test, and shows `reason`. It works at any depth, also where the test catches the error. In the
 * `start` of a `useServer`, it skips the tests that use that server.
 */
export const notRun = (reason: string): never => {
  lastReason = reason
  throw new NotRun(reason)
}

/** The reason given since this was last called. */
export const takeReason = () => {
  const reason = lastReason
  lastReason = undefined
  return reason
}

/** Effect copies an error on its way out of a test, so only the message is left to know it by. */
export const reasonIn = (errors: ReadonlyArray<{ message: string }> = []) =>
  errors.map(({ message }) => message.split(PREFIX)[1]).find((reason) => reason !== undefined)
