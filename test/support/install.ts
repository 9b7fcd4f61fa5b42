import { install } from "./programs.js"

export const setup = () => install()
