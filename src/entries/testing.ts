export * as TestDriver from "../TestDriver.js"
export { type Fault, Faults } from "../session/faults/Faults.js"
