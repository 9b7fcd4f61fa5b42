import fc from "fast-check"
import { expect, it } from "vitest"
import { Loan } from "../../src/core/model.js"
import { WaitQueue } from "../../src/core/WaitQueue.js"

it("agrees with a plain array on who is oldest and whose deadline is first", () => {
  const operation = fc.tuple(fc.nat(2), fc.nat(100), fc.constantFrom("usual", "patient", undefined))
  const agrees = (operations) => {
    const queue = new WaitQueue(50)
    const model = []
    operations.forEach(([kind, number, timeout], now) => {
      if (kind > 0) {
        model.push(Object.assign(new Loan(timeout ?? number, undefined, true, undefined), { since: now }))
        queue.add(model.at(-1))
      } else if (model.length > 0) {
        const loan = model[number % model.length]
        queue.remove(loan)
        if (timeout) model.splice(model.indexOf(loan), 1)
        else queue.putBack(loan)
      }
      expect(queue.oldest).toBe(model[0])
      const first = (loans) => Math.min(...loans.map((loan) => queue.deadline(loan)))
      expect(first(queue.mostUrgent)).toBe(first(model))
      expect([queue.size, [...queue].length]).toEqual([model.length, model.length])
    })
  }
  fc.assert(fc.property(fc.array(operation, { maxLength: 200, size: "max" }), agrees), { seed: 1, numRuns: 100 })
})
