import { afterEach, beforeEach } from "vitest"
import { reasonIn, takeReason } from "./external.js"

beforeEach(() => void takeReason())

afterEach(({ task, skip }) => {
  // Among concurrent tests, only the error says which one called `notRun`.
  const reason = task.concurrent ? reasonIn(task.result?.errors) : takeReason()
  if (reason !== undefined) skip(reason)
})
